"""OpenPBS and PBS Professional, through their commands and accounting logs."""
