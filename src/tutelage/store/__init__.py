"""Models on disk: finding them, their manifests, and the folders of runs."""
