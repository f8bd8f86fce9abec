"""The plain definition of the module: dense float64 tables, autograd, and one formula a rule.

It shares no code with the package. It reads only the settings of a module and its optimizer.
"""

import math

import torch

from tests.support import assert_close, snapshot


def mean_square(x):
    return x.square().mean(1, keepdim=True)


def norm(x):
    return x.norm(dim=1, keepdim=True)


# A rule maps the settings, the weights, gradient and state of the rows in a batch, and the step
# (from 1) to the new weights. It changes the state dict in place; per-row state is a column.


def sgd(o, w, g, s, t):
    return w - o.lr * g


def adagrad(o, w, g, s, t):
    s["sum"] += g * g
    return w - o.lr * g / (s["sum"].sqrt() + o.eps)


def rowwise_adagrad(o, w, g, s, t):
    if o.weight_decay_mode == "l2":
        g = g + o.weight_decay * w
    else:
        w = w * (1 - o.lr * o.weight_decay)
    s["sum"] += mean_square(g)
    w = w - o.lr * g / (s["sum"].sqrt() + o.eps)
    return w.renorm(2, 0, o.max_norm) if o.max_norm else w


def counter_adagrad(o, w, g, s, t):
    count, top = s["row_counter"], s["max_counter"]
    if o.counter_halflife > 0:
        count *= 0.5 ** ((t - s["prev_iter"]) / o.counter_halflife)
    elif o.counter_halflife == 0:
        count.zero_()
    count += 1
    s["prev_iter"].fill_(t)
    s["sum"] += mean_square(g + o.weight_decay * w if o.weight_decay_mode == "l2" else g)
    rate = o.lr / (s["sum"].sqrt() + o.eps)
    if t <= o.adjustment_iter:
        return w - rate * g
    adjusted = {
        "equal": rate,
        "tail_id_lr_increase": rate * ((top / (count + 1)) ** o.adjustment_ub).clamp(1, 10),
        "tail_id_lr_decrease": rate * (((count + 1) / top) ** o.adjustment_ub).clamp(0.1, 1),
        "counter_sgd": o.lr / ((o.adjustment_ub * count).sqrt() + o.eps),
    }[o.learning_rate_mode]
    threshold = o.tail_id_threshold
    if o.tail_id_threshold_is_ratio:
        threshold = math.floor(threshold * top)
    decay = o.weight_decay * (rate if o.weight_decay_mode == "l2" else o.lr)
    return w - o.counter_halflife / count * decay * w - adjusted.where(count > threshold, rate) * g


def adam_direction(o, w, g, s, t):
    rowwise = type(o).__name__.startswith("PartialRowwise")
    s["exp_avg"].lerp_(g, 1 - o.beta1)
    s["exp_avg_sq"].lerp_(mean_square(g) if rowwise else g * g, 1 - o.beta2)
    mean, square = s["exp_avg"] / (1 - o.beta1**t), s["exp_avg_sq"] / (1 - o.beta2**t)
    return mean / (square.sqrt() + o.eps) + o.weight_decay * w


def adam(o, w, g, s, t):
    return w - o.lr * adam_direction(o, w, g, s, t)


def lamb(o, w, g, s, t):
    direction = adam_direction(o, w, g, s, t)
    return w - o.lr * (norm(w) / norm(direction) * direction).nan_to_num(0)


def lars(o, w, g, s, t):
    rate = o.lr * o.eta * norm(w) / (norm(g) + o.weight_decay * norm(w))
    s["momentum"] = o.momentum * s["momentum"] + (rate * (g + o.weight_decay * w)).nan_to_num(0)
    return w - s["momentum"]


def ftrl(o, w, g, s, t):
    s["sum"] += g * g
    rate = o.lr / (o.beta + s["sum"].sqrt())
    z = s["penalty"] + g - w / rate
    w = -torch.nn.functional.softshrink(z, o.l1) / (1 / rate + o.l2)
    s["penalty"] = z + w / rate
    return w


RULES = {
    "SGD": sgd,
    "Adagrad": adagrad,
    "RowwiseAdagrad": rowwise_adagrad,
    "CounterRowwiseAdagrad": counter_adagrad,
    "Adam": adam,
    "PartialRowwiseAdam": adam,
    "LAMB": lamb,
    "PartialRowwiseLAMB": lamb,
    "LARS": lars,
    "FTRL": ftrl,
}


class Reference:
    """Starts as a copy of `tbe`, and is called in the same way. `train` also updates it."""

    def __init__(self, tbe, pooling="sum", feature_table_map=None, rule=None):
        self.tables, self.optimizer, self.pooling = tbe.tables, tbe.optimizer, pooling
        self.features = feature_table_map or range(len(tbe.tables))
        self.rule = rule or RULES.get(type(tbe.optimizer).__name__)
        self.state = {key: value.double() for key, value in snapshot(tbe).items()}
        self.weights = [self.state[f"{t.name}.weight"].requires_grad_() for t in self.tables]
        self.used = [torch.zeros(t.rows, dtype=torch.bool) for t in self.tables]
        self.max_counter = 1.0

    def __call__(self, indices, offsets, weights=None, sizes=None):
        indices, offsets = indices.cpu().long(), offsets.cpu().long()
        scale = torch.ones(len(indices)) if weights is None else weights.cpu()
        scale = scale.double() * (indices != -1)
        size = (len(offsets) - 1) // len(self.features)
        outputs, first = [], 0
        for feature, table in enumerate(self.features):
            bags = sum(sizes[feature]) if sizes else size
            bounds = offsets[first : first + bags + 1]
            first += bags
            span = slice(bounds[0], bounds[-1])
            ids, lengths = indices[span], bounds.diff()
            ids = ids.where((ids >= -1) & (ids < self.tables[table].rows), 0)
            self.used[table][ids[ids >= 0]] = True
            rows = self.weights[table][ids] * scale[span, None]
            if self.pooling != "none":
                bag = torch.arange(bags).repeat_interleave(lengths)
                rows = rows.new_zeros(bags, rows.shape[1]).index_add(0, bag, rows)
            if self.pooling == "mean":
                rows = rows / lengths.clamp(min=1)[:, None]
            outputs.append(rows)
        if sizes:
            pieces = [output.split(ranks) for output, ranks in zip(outputs, sizes, strict=True)]
            return torch.cat([p.flatten() for rank in zip(*pieces, strict=True) for p in rank])
        return torch.cat(outputs, 0 if self.pooling == "none" else 1)

    def backward(self, batch):
        """Add the batch's gradient to those held, and return its output."""
        output = batch.forward(self)
        limit = self.optimizer.max_gradient or math.inf
        output.backward(batch.gradient(output).clamp(-limit, limit))
        return output.detach()

    @torch.no_grad()
    def update(self):
        self.state["step"] += 1
        step = int(self.state["step"])
        if step % getattr(self.optimizer, "max_counter_update_freq", math.inf) == 0:
            self.max_counter = 1 + max(
                self.state[f"{t.name}.row_counter"].max() for t in self.tables
            )
        if "summary" in self.state:
            self.state["summary"].fill_(self.max_counter)
        for table, weights, used in zip(self.tables, self.weights, self.used, strict=True):
            if not table.frozen and used.any():
                whole = {
                    name: self.state[f"{table.name}.{name}"].view(table.rows, -1)
                    for name in self.optimizer.state
                }
                state = {name: value[used] for name, value in whole.items()}
                state["max_counter"] = self.max_counter
                weights[used] = self.rule(
                    self.optimizer, weights[used], weights.grad[used], state, step
                )
                for name, value in whole.items():
                    value[used] = state[name]
            weights.grad = None
            used.zero_()

    def train(self, batch):
        output = self.backward(batch)
        self.update()
        return output


def check_training(tbe, batches, tolerance=1e-4, **options):
    """Train `tbe` beside its reference, and compare every output and the final state."""
    reference = Reference(tbe, **options)
    for batch in batches:
        assert_close(batch.train(tbe), reference.train(batch), tolerance)
    assert_close(snapshot(tbe), reference.state, tolerance)
