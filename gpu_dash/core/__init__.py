"""The basic types that describe one call: its state, context, record and failure."""
