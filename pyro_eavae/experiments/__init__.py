"""The paper's experiments, grouped by their question: a model and its test set in, labelled arrays out."""
