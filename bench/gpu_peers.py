"""PyTorch at its fastest on a GPU: the whole step in a CUDA graph, with and without `torch.compile`."""

from typing import Any

from contenders import CompiledTorch, Torch

WARM_UP_STEPS = 3  # before a capture, the optimiser's state and the compiled code must exist


class GraphedTorch(Torch):
    """On the CPU, where there are no graphs, it runs the same step directly."""

    name = "PyTorch, CUDA graph"
    replay: Any = None

    def epoch(self, shuffle: bool = True) -> float:
        import torch

        if self.replay is None:
            self.capture()
        order = (torch.randperm if shuffle else torch.arange)(len(self.y), device=self.y.device)
        self.total.zero_()
        for rows in order.split(self.workload.batch_size):
            self.rows.copy_(rows)
            self.replay()
        return float(self.total) / self.workload.steps

    def capture(self) -> None:
        import torch

        self.rows = torch.arange(self.workload.batch_size, device=self.y.device)
        self.total = torch.zeros((), device=self.y.device)

        def step() -> None:
            self.total += self.step(self.rows)

        self.replay = step
        if not self.gpu:
            return
        torch.backends.cuda.matmul.allow_tf32 = self.tf32
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_STEPS):
                step()
        torch.cuda.current_stream().wait_stream(stream)
        self.optimizer.zero_grad()
        with torch.cuda.graph(graph):
            step()
        self.replay = graph.replay


class CompiledGraphedTorch(GraphedTorch, CompiledTorch):
    name = "torch.compile, CUDA graph"
