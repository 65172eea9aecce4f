"""The config's sections. Each setting says on its field what it means and when it may change."""
