"""The self-test, with which a maintainer checks the limits, the archive and the webhook on a running app."""
