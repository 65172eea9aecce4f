"""The models at work. Engines take plain values, and know no config, artifact or stage."""
