"""Implements `duration="auto"`: learns to predict a call's run time from features of its arguments."""
