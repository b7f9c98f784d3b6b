"""Table 1 of Schwarzer et al., arXiv 2606.03430: the published figures, for comparison only."""

# (clients, attack, our name for the defense) -> TPR, FPR, precision, F1, macro-F1, ROC-AUC
TABLE_1 = {
    (1, "maze", "fdinet"): (0.545, 0.530, 0.507, 0.525, 0.507, 0.488),
    (1, "maze", "prada"): (0.840, 0.000, 1.000, 0.913, 0.919, 0.920),
    (1, "maze", "flowguard-ode"): (0.965, 0.170, 0.850, 0.904, 0.897, 0.921),
    (1, "disguide", "fdinet"): (1.000, 0.530, 0.644, 0.784, 0.712, 0.988),
    (1, "disguide", "prada"): (0.833, 0.000, 1.000, 0.909, 0.918, 0.917),
    (1, "disguide", "flowguard-ode"): (1.000, 0.170, 0.850, 0.919, 0.913, 1.000),
    (100, "maze", "fdinet"): (0.500, 0.530, 0.485, 0.493, 0.485, 0.473),
    (100, "maze", "prada"): (0.000, 0.000, 0.000, 0.000, 0.333, 0.500),
    (100, "maze", "flowguard-ode"): (0.965, 0.170, 0.850, 0.904, 0.897, 0.922),
    (100, "disguide", "fdinet"): (1.000, 0.530, 0.644, 0.784, 0.712, 0.989),
    (100, "disguide", "prada"): (0.000, 0.000, 0.000, 0.000, 0.333, 0.500),
    (100, "disguide", "flowguard-ode"): (1.000, 0.170, 0.850, 0.919, 0.913, 1.000),
}
