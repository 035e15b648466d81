"""Measures the memory of whole devices and of single calls.

The dashboard and the queue use the device readings. A call's readings are used to enforce its memory limit.
"""
