"""The compiler's representations: expressions, the graph, stages and loops."""
