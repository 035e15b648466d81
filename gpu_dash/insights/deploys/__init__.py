"""Fingerprints each start of the app, and says what a deploy changed and what that did to the calls."""
