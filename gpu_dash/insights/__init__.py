"""Interprets the records: the health verdict, summaries of the stored history, advice and alerts."""
