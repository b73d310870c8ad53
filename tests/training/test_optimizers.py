import pytest
import torch

from segcli import models
from segcli.config import compose
from segcli.training.learning.muon import POLYNOMIAL, UPDATE_SIZE, Muon, Updates, orthogonalised
from segcli.training.learning.optimizers import make_optimizers
from segcli.training.learning.supervision import Supervised
from tests.training.helpers import CountedOps


@pytest.mark.parametrize("shape", [(8, 72), (72, 8), (1, 9)])
def test_orthogonalising_levels_the_singular_values_and_keeps_the_directions(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = left * torch.logspace(-4, -6, min(shape)) @ right
    values = left.T @ orthogonalised(matrix[None])[0] @ right.T
    assert 0.65 < values.diag().min() <= values.diag().max() < 1.25
    assert (values - values.diag().diag()).abs().max() < 1e-3


def one_iteration_at_a_time(matrix):
    linear, cubic, quintic = POLYNOMIAL
    matrix = matrix.double() / matrix.norm()
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
    return matrix.float()


@pytest.mark.parametrize("rank", [1, 4, 64])
def test_multiplying_the_small_factors_first_is_accurate_at_any_rank(rank):
    torch.manual_seed(0)
    matrix = torch.randn(64, rank) @ torch.randn(rank, 576)
    expected = one_iteration_at_a_time(matrix)
    assert (orthogonalised(matrix[None])[0] - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("padded", [False, True])
def test_matrices_in_one_stack_do_not_affect_each_other(padded):
    torch.manual_seed(0)
    shapes = [(8, 4, 3, 3), (8, 4, 3, 3), (40, 6, 1, 1), (3, 5, 3, 3), (2, 150, 3, 3)]
    weights = [10**n * torch.randn(shape) for n, shape in enumerate(shapes)]
    weights[0] = weights[0].contiguous(memory_format=torch.channels_last)
    updates = Updates(weights, padded)
    for weight in weights:
        assert updates.of[weight].copy_(weight).stride() == weight.stride()
    updates.orthogonalise()
    for weight in weights:
        matrix = weight.flatten(1)
        expected = UPDATE_SIZE * max(matrix.shape) ** 0.5 * one_iteration_at_a_time(matrix)
        torch.testing.assert_close(updates.of[weight].flatten(1), expected, atol=1e-3, rtol=0)


def test_off_the_cpu_more_filters_take_no_more_ops():
    counts = []
    for widths in ([8], range(8, 48)):
        weights = [torch.empty(width, 8, 3, 3, device="meta", requires_grad=True) for width in widths]
        for weight in weights:
            weight.grad = torch.empty_like(weight)
        muon = Muon([{"params": weights, "lr": 0.1}], 0.9)
        muon.step()
        with CountedOps() as ops:
            muon.step()
        counts.append(ops.count)
    assert 0 < counts[0] == counts[1] < 45


def test_a_filter_rests_while_it_has_no_gradient():
    weights = [torch.ones(4, 9, requires_grad=True) for _ in range(2)]
    muon = Muon([{"params": [weight], "lr": 0.1, "weight_decay": 0.1} for weight in weights], 0.9)
    for learning, resting in (weights, weights[::-1]):
        learning.grad, resting.grad = torch.eye(4, 9), None
        before = learning.clone(), resting.clone()
        muon.step()
        assert not torch.equal(learning, before[0]) and torch.equal(resting, before[1])


def test_a_zero_gradient_moves_nothing():
    assert not orthogonalised(torch.zeros(1, 4, 9)).any()


def test_filters_move_as_torchs_muon_moves_their_matrix():
    torch.manual_seed(0)
    ours = torch.randn(8, 4, 3, 3).contiguous(memory_format=torch.channels_last).requires_grad_()
    theirs = ours.detach().flatten(1).clone().requires_grad_()
    # torch sizes its updates at 0.2 where ours are 0.3.
    optimizers = [
        Muon([{"params": [ours], "lr": 0.2, "weight_decay": 0.3}], momentum=0.9),
        torch.optim.Muon([theirs], lr=0.3, weight_decay=0.2, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(3):
        ours.grad = torch.randn_like(ours)
        theirs.grad = ours.grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours.flatten(1), theirs, atol=0.015, rtol=0)  # theirs is in bfloat16


@pytest.mark.parametrize(
    ("pretrained", "for_muon"), [(False, ["encoder.0", "decoder.1"]), (True, ["decoder.1"])]
)
def test_muon_takes_the_narrow_new_filters_and_adamw_the_rest(pretrained, for_muon):
    model = models.build("mini", 2, widths=[4, 260])
    config = compose(["train.weight_decay=0"]).train
    adamw, muon = (
        {parameter for group in optimizer.param_groups for parameter in group["params"]}
        for optimizer in make_optimizers(Supervised(model, deep=False), config, pretrained, fused=False)
    )
    narrow = {*(model.get_submodule(name).block.convs[0].weight for name in for_muon)}
    assert muon == narrow | {model.decoder[0].block.convs[1].weight}
    assert adamw == set(model.parameters()) - muon


def test_muon_tunes_the_dense_filters_of_mobiles_encoder_at_the_encoders_rate():
    model = models.build("mobile", 2, pretrained=False)
    config = compose(["train.weight_decay=0"]).train
    _, muon = make_optimizers(Supervised(model, deep=False), config, pretrained=True, fused=False)
    shares = {parameter: group["share"] for group in muon.param_groups for parameter in group["params"]}
    block = model.encoder.stage4[0]
    assert shares[block.pw_exp.conv.weight] == config.encoder_lr
    assert block.dw_mid.conv.weight not in shares


def test_under_a_loss_scaler_muon_skips_an_overflow_without_reading_it_back(monkeypatch):
    torch.manual_seed(0)
    plain = torch.randn(4, 9, requires_grad=True)
    scaled = plain.detach().clone().requires_grad_()
    first, second = (Muon([{"params": [w], "lr": 0.1, "weight_decay": 0.3}], 0.9) for w in (plain, scaled))
    scaler = torch.amp.GradScaler("cpu")
    for overflow in (True, False, True, False):
        plain.grad = torch.randn(4, 9)
        scaled.grad = scaler.scale(plain.grad)
        if overflow:
            scaled.grad[0, :2] = torch.tensor([torch.inf, torch.nan])
        else:
            first.step()
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "item", lambda _: pytest.fail("this waits for a GPU"))
            scaler.step(second)
        scaler.update()
        torch.testing.assert_close(scaled, plain)
