"""Pure rules, from a `Snapshot` to a `Report`: progress, edges, then the graph."""
