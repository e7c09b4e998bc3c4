"""Whatever runs in plain torch gets its true figure, and is given back as it was."""

import copy
import threading
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from harness import InputError, evaluate
from harness.hardware import true_float32
from tests.subjects import exactly_robust, linear

EPS = 0.01
pytestmark = pytest.mark.filterwarnings("ignore")  # torch deprecates much of what users bring


class Around(nn.Module):
    def __init__(self, net, call, **attributes):
        super().__init__()
        self.net, self.call = net, call
        vars(self).update(attributes)

    def forward(self, images):
        return self.call(self, images)


def around(call, **attributes):
    return lambda net: Around(net, call, **attributes)


def shifts_its_input(self, images):
    images.data -= 0.5
    return self.net(images + 0.5)


def wipes_its_input(self, images):
    logits = self.net(images * 1)
    images.data.zero_()
    return logits


def reuses_its_output(self, images):
    logits = self.net(images)
    return logits if logits.requires_grad else self.kept[: len(logits)].copy_(logits)


def asks_for_a_leaf(self, images):
    images.requires_grad = True
    return self.net(images)


def takes_gradients_itself(self, images):
    (slope,) = torch.autograd.grad(self.net(images).sum(), images)
    return self.net(images + 0 * slope)


def sets_cudnn_flags(self, images):
    with torch.backends.cudnn.flags(enabled=False):
        return self.net(images)


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, net, images, *weights):
        ctx.net, ctx.images = net, images.detach()
        return net(images)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            inputs = [ctx.images.requires_grad_(), *ctx.net.parameters()]
            return None, *torch.autograd.grad(ctx.net(inputs[0]), inputs, gradient)


class WithATrainingLoop(nn.Sequential):
    def train(self, epochs=10):
        raise AssertionError("training has begun")


class WithItsOwnEval(nn.Sequential):
    noise = 1.0

    def eval(self):
        self.noise = 0.0
        return super().eval()

    def forward(self, images):
        return self[0](images + self.noise * torch.rand_like(images))


def with_sparse_weights(net):
    model = Around(net, lambda self, x: F.linear(x.flatten(1), self.weight.to_dense(), self.net[1].bias))
    model.register_buffer("weight", net[1].weight.data.to_sparse_csr())
    return model


def made_for_inference(net):
    with torch.inference_mode():
        return copy.deepcopy(net)


def in_float64(net):
    weight, bias = net[1].weight.data.double(), net[1].bias.data.double()
    return lambda images: F.linear(images.flatten(1), weight, bias)


def exported(net, count, **options):
    return torch.export.export(net, (torch.rand(count, 3, 8, 8),), **options).module()


MODELS = {
    "attribute": around(lambda self, x: SimpleNamespace(logits=self.net(x))),
    "dict": around(lambda self, x: {"logits": self.net(x)}),
    "tuple": around(lambda self, x: (self.net(x), x)),
    "list": around(lambda self, x: [self.net(x), None]),
    "named tuple": around(lambda self, x: namedtuple("Output", "scores features")(self.net(x), x)),
    "convolutional head": around(lambda self, x: self.net(x)[:, :, None, None]),
    "squeezed": around(lambda self, x: self.net(x).squeeze()),
    "log-softmax": around(lambda self, x: self.net(x).log_softmax(1)),
    "view": around(lambda self, x: self.net(x.view(len(x), -1))),
    "in place": around(lambda self, x: self.net(x.mul_(2).div_(2))),
    "shifts its input": around(shifts_its_input),
    "wipes its input": around(wipes_its_input),
    "reuses its output": around(reuses_its_output, kept=torch.zeros(1024, 10)),
    "asks for a leaf": around(asks_for_a_leaf),
    "takes gradients": around(takes_gradients_itself),
    "cudnn flags": around(sets_cudnn_flags),
    "reentrant checkpoint": around(lambda self, x: checkpoint(self.net, x, use_reentrant=True)),
    "checkpoint": around(lambda self, x: checkpoint(self.net, x, use_reentrant=False)),
    "own checkpoint": around(lambda self, x: Recomputed.apply(self.net, x, *self.net.parameters())),
    "uncopyable": around(lambda self, x: self.net(x), lock=threading.Lock()),
    "training loop": lambda net: WithATrainingLoop(nn.Dropout(), net),
    "own eval": WithItsOwnEval,
    "sparse": with_sparse_weights,
    "inference tensors": made_for_inference,
    "float64": lambda net: net.double(),
    "casts to float64": lambda net: Around(net.double(), lambda self, x: self.net(x.double())),
    "float64 function": in_float64,
    "function": lambda net: lambda images: net(images),
    "method": lambda net: net.forward,
    "partial": lambda net: partial(nn.Sequential.forward, net),
    "function with dropout": lambda net: nn.Sequential(nn.Dropout(), net).train().forward,
    "scripted": torch.jit.script,
    "frozen script": lambda net: torch.jit.freeze(torch.jit.script(net)),
    "exported": lambda net: exported(net, 5, dynamic_shapes=({0: torch.export.Dim("n")},)),
    "exported for one": lambda net: exported(net, 1),
    "exported for three": lambda net: exported(net, 3),
    "exported for eight": lambda net: exported(net, 8),
    "compiled": lambda net: torch.compile(net, backend="eager"),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_form_of_one_function_gets_its_figure(name):
    net, images, labels = linear(n=20)
    exact, given = exactly_robust(net, images, labels, "Linf", EPS), images.clone()
    result = evaluate(MODELS[name](net), images, labels, eps=EPS)
    assert 0 < sum(exact) < len(exact)
    assert (result.examples.robust.tolist(), result.flags) == (exact, [])
    assert torch.equal(images, given)
    assert (result.adversarial - given).abs().max() <= EPS + 1e-7
    assert all(weight.grad is None and weight.requires_grad for weight in net.parameters())


@pytest.mark.parametrize("name", ["shifts its input", "reentrant checkpoint", "own checkpoint", "asks for a leaf"])
def test_plain_gradient_attacks_see_the_same_function(name):
    net, images, labels = linear(n=20)
    plain, wrapped = (evaluate(model, images, labels, eps=EPS, protocol="pgd") for model in (net, MODELS[name](net)))
    assert torch.equal(plain.adversarial, wrapped.adversarial)


def test_a_surrogate_may_take_any_form_too():
    net, images, labels = linear(n=20)
    blind = Around(net, lambda self, x: self.net(x.detach()))
    result = evaluate(blind, images, labels, eps=0.2, surrogate=MODELS["tuple"](copy.deepcopy(net).double()).forward)
    assert result.robust_accuracy == 0


@pytest.mark.parametrize("head", [lambda z: z, lambda z: z.squeeze(), torch.sigmoid], ids=["column", "flat", "sigmoid"])
def test_one_output_decides_between_two_classes(head):
    net, images, labels = linear(classes=2, n=20)
    result = evaluate(lambda x: head(net(x).diff(dim=1)), images, labels, eps=EPS, protocol="pgd")
    assert result.examples.robust.tolist() == exactly_robust(net, images, labels, "Linf", EPS)


def test_one_hot_labels_are_the_same_data():
    net, images, labels = linear()
    plain, one_hot = (evaluate(net, images, given, eps=0) for given in (labels, F.one_hot(labels, 10).float()))
    assert plain.record.data.sha256 == one_hot.record.data.sha256


def test_bounds_pass_through_dropout_to_one_logit():
    net, images, labels = linear(classes=2)
    head = nn.Linear(192, 1)
    head.weight.data, head.bias.data = net[1].weight.data.diff(dim=0), net[1].bias.data.diff()
    result = evaluate(
        nn.Sequential(nn.Flatten(), nn.Dropout(), head, nn.Identity()), images, labels, eps=EPS, certify=True
    )
    assert result.examples.certified.tolist() == exactly_robust(net, images, labels, "Linf", EPS)


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo().min])
def test_hidden_classes_change_nothing_and_cost_little(fill):
    net, images, labels = linear(classes=5, n=20)
    plain = evaluate(net, images, labels, eps=EPS)
    hidden = evaluate(lambda x: F.pad(net(x), (0, 3), value=fill), images, labels, eps=EPS)
    assert (hidden.record.robust.tolist(), hidden.flags) == (plain.record.robust.tolist(), [])
    assert hidden.forward_passes <= 3 * plain.forward_passes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("insists", [False, True])
def test_half_precision_is_attacked_and_handed_back(dtype, insists):
    def call(self, images):
        if self.cached is None:
            self.cached = self.net[1].weight.new_zeros(10, 10)
        logits = self.net(images.to(dtype if insists else self.mix.dtype))
        return logits @ self.mix + logits @ self.cached

    net, images, _ = linear(n=20)
    labels = net.to(dtype).float()(images).argmax(1)
    exact = exactly_robust(net, images, labels, "Linf", EPS)
    model = Around(net.to(dtype), call, mix=torch.eye(10, dtype=dtype), cached=None)
    result = evaluate(model, images, labels, eps=EPS)
    assert (result.record.robust != exact).sum() <= insists  # its own rounding may move one
    assert model(images).dtype == dtype


def test_dynamic_quantization_is_judged_an_image_at_a_time():
    net, images, labels = linear(n=8)
    model = torch.ao.quantization.quantize_dynamic(net, {nn.Linear})
    result = evaluate(model, images, labels, eps=EPS, protocol="fgsm")
    assert result.record.predictions == [int(model(image[None]).argmax()) for image in images]


@pytest.mark.parametrize("error", [RuntimeError, TypeError])
def test_a_broken_backward_pass_is_no_zero_gradient(error):
    class Broken(torch.autograd.Function):
        forward = staticmethod(lambda ctx, images: images.clone())

        @staticmethod
        def backward(ctx, gradient):
            raise error("a slip")

    net, images, labels = linear()
    with pytest.raises(InputError, match="input gradient is taken: a slip"):
        evaluate(lambda x: net(Broken.apply(x)), images, labels, eps=EPS, protocol="pgd")


def test_a_function_outside_torch_is_flagged():
    net, images, labels = linear(n=8)
    weight, bias = net[1].weight.data.numpy(), net[1].bias.data.numpy()
    result = evaluate(lambda x: x.flatten(1).numpy() @ weight.T + bias, images, labels, eps=EPS, protocol="fgsm")
    assert (result.clean_accuracy, result.flags) == (1, ["zero-gradient"])


def test_another_default_dtype_changes_nothing():
    net, images, labels = linear(n=20)
    exact = exactly_robust(net, images, labels, "Linf", EPS)
    torch.set_default_dtype(torch.float64)
    try:
        result = evaluate(net.double(), images.double(), labels, eps=EPS)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert result.examples.robust.tolist() == exact


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
    ],
)
def test_precision_switches_can_be_read_inside_and_are_put_back(choose):
    backends, cpu = torch.backends, torch.device("cpu")

    def switches():
        return [each.fp32_precision for each in (backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul)]

    with true_float32(cpu):  # undoes the choice
        choose()
        before = switches()
        with true_float32(cpu):
            assert (backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32) == (False, False)
            with backends.cudnn.flags():
                pass
            assert "tf32" not in switches()
        assert switches() == before
    assert backends.cudnn.allow_tf32
