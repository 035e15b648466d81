"""What `gpu-dash doctor` looks at. Each check gives Findings."""
