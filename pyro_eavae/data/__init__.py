"""From files to prepared tensors."""
