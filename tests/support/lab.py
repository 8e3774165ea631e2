"""A fault lab for training jobs, whose links a test can slow."""

from support.slurm import Cluster

# Of a healthy link's 200 Mbit/s, TCP's headers take 4%.
LINK_BYTES_PER_S = 24e6


class TrainingLab(Cluster):
    """Nodes on one switch. Give it to `install(cluster=...)`; each node then takes one rank."""

    def __init__(self, nodes=2):
        super().__init__(nodes=nodes, switches=1)
        self.nodes = [f"n{number}" for number in range(1, nodes + 1)]

    def set_links(self, percent):
        """Hold every node's link at this share of its rate. 100 repairs them."""
        for node in self.nodes:
            self.degrade(node, "link", percent)
