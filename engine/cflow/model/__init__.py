"""What a model is: spec, presets, wirings, graph, weights and quantisation."""
