"""The outlier score: features of an input, their density among normal inputs, and a conformal p-value."""
