"""The checks that data passes before anything runs on the device."""
