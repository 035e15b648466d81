"""Connects the other packages in one `Engine`, and takes each call through that engine."""
