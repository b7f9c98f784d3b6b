"""The trained CIFAR-10 bundle."""
