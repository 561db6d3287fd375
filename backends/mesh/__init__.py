"""Makes a graph one rank's part of itself, and checks that the ranks agree."""
