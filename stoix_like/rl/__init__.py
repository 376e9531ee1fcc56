"""The mathematics that systems are assembled from. Nothing here knows a system."""
