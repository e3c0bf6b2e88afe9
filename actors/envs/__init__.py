"""The edge between environments and Repertory: building, describing and stepping them."""
