"""The private names of other libraries that gpu_dash uses, and every patch that it applies to them."""
