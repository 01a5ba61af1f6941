"""One file per question of the paper: a model and images in, labelled arrays out."""
