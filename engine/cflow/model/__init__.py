"""The architecture alone: nodes, graph, hyperparameters, net, wirings, spec and presets."""
