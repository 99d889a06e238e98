"""The settings for a run without a config, chosen from its data and its device."""
