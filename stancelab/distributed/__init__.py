"""Ray clusters. Ray is imported only when a cluster is named."""
