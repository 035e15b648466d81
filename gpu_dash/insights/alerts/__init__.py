"""Decides when the maintainer should be told something, and posts it to the webhook."""
