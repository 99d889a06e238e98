"""The few types that every layer shares."""
