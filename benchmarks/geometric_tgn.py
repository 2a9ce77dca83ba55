"""torch-geometric's TGN, put together from its public parts, at our widths and neighbour count."""

import torch
from torch import Tensor, nn

from slimstep.temporal import Events
from slimstep.temporal._batches import Stream, cut
from slimstep.temporal._evaluation import evaluation_question, ranked_ahead

# torch-geometric calls these on import, and recent torch has dropped them.
for _name in ("script", "_overload", "_overload_method"):
    if not hasattr(torch.jit, _name):
        setattr(torch.jit, _name, lambda function, *args, **keywords: function)

from torch_geometric.nn import TGNMemory, TransformerConv  # noqa: E402
from torch_geometric.nn.models import tgn  # noqa: E402

WIDTH, HEADS, NEIGHBOURS, BATCH = 100, 2, 10, 600


class GeometricTGN(nn.Module):
    def __init__(self, events: Events, lr: float, negatives: int) -> None:
        super().__init__()
        self.events, self.negatives = events, negatives
        self.times = (events.times - events.times[0]).long()
        # It needs at least one feature.
        self.features = events.features if events.features.numel() else torch.zeros(len(events), 1)
        count = self.features.shape[1]
        message = tgn.IdentityMessage(count, WIDTH, WIDTH)
        self.memory = TGNMemory(events.nodes, count, WIDTH, WIDTH, message, tgn.LastAggregator())
        self.sampler = tgn.LastNeighborLoader(events.nodes, NEIGHBOURS)
        self.attention = TransformerConv(
            WIDTH, WIDTH // HEADS, heads=HEADS, dropout=0.2, edge_dim=WIDTH + count
        )
        self.as_source, self.as_destination = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.score = nn.Linear(WIDTH, 1)
        self.optimizer = torch.optim.Adam(self.parameters(), lr=lr, fused=True)

    def scores_then_update(self, span: range, columns: Tensor) -> Tensor:
        rows = slice(span.start, span.stop)
        sources = self.events.sources[rows]
        nodes, edges, events = self.sampler(torch.cat([sources, columns.flatten()]).unique())
        places = torch.empty(self.events.nodes, dtype=torch.long)
        places[nodes] = torch.arange(len(nodes))
        states, updated_at = self.memory(nodes)
        codes = self.memory.time_enc((updated_at[edges[0]] - self.times[events]).float())
        states = self.attention(states, edges, torch.cat([codes, self.features[events]], 1))
        hidden = (
            self.as_source(states)[places[sources]] + self.as_destination(states)[places[columns]]
        )
        self.memory.update_state(sources, columns[0], self.times[rows], self.features[rows])
        self.sampler.insert(sources, columns[0])
        return self.score(hidden.relu())[..., 0].T

    def train_epoch(self) -> None:
        self.train()
        self.memory.reset_state()
        self.sampler.reset_state()
        first = self.events.first_destination or 0
        for span in cut(self.events._split()[0], BATCH):
            drawn = torch.randint(first, self.events.nodes, (self.negatives, len(span)))
            columns = torch.cat([self.events.destinations[None, span.start : span.stop], drawn])
            scores = self.scores_then_update(span, columns)
            self.optimizer.zero_grad()
            (scores.logsumexp(1) - scores[:, 0]).mean().backward()
            self.optimizer.step()
            self.memory.detach()

    @torch.no_grad()
    def validation_and_test_mrr(self) -> tuple[float, float]:
        """Against the negatives that our model meets."""
        self.eval()
        stream, results = Stream(self.events), []
        for part in self.events._split()[1:]:
            ranks = []
            for span in cut(part, BATCH):
                question = evaluation_question(stream, span, neighbours=0)
                columns = question.sample.nodes[question.sample.roots].view(-1, len(span))[1:]
                scores = self.scores_then_update(span, columns)
                ranks.append(1 / (1 + ranked_ahead(scores, question.counts)))
            results.append(torch.cat(ranks).mean().item())
        return results[0], results[1]
