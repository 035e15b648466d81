"""One call: its states, its context, its record and its failure."""
