"""Image classifiers: their models, data, training and prediction."""
