import common
import torch
from torch_geometric import data, loader, nn


class Graphs(common.Points):
    def __getitem__(self, index):
        x, y = common.point(index)
        nodes = 3 + index % 4
        edges = torch.randint(nodes, (2, 6))
        return data.Data(x=x * torch.rand(nodes, 1), edge_index=edges, y=torch.tensor([y]))


common.seed()
network = nn.GCNConv(common.WIDTH, 2)
batches = common.loader(Graphs(), kind=loader.DataLoader)
for _ in range(2):
    for batch in batches:
        network.zero_grad()
        scores = nn.global_mean_pool(network(batch.x, batch.edge_index), batch.batch)
        torch.nn.functional.cross_entropy(scores, batch.y).backward()
        torch.optim.SGD(network.parameters(), lr=0.1).step()
common.report(network)
