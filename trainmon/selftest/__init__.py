"""``trainmon selftest``: checks and measures the accelerator path on the user's own device."""
