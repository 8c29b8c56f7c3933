"""The tasks of a training, whose results are stored under the hash of their inputs."""
