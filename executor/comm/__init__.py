"""The mesh, its process groups, and the transport between pipeline ranks."""
