"""Certificates: this build, model and placement answered correctly on this machine, then ran this fast."""
