"""Keeps what happened to the app as a whole: its runs, the fingerprints of its deploys, and its alerts."""
