"""The encoders, and the families of distribution that they give."""
