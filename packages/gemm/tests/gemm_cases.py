"""Products of awkward shapes and layouts, for any kernel."""

import torch
from hypothesis import strategies as st

from gemm_fakes import assert_accurate
from leantrain_gemm import Gemm

SIZES = st.sampled_from([1, 2, 7, 16, 33, 70])


@st.composite
def gemms(draw, dtypes, device="cpu", depths=SIZES):
    dtype, batch = draw(st.sampled_from(dtypes)), draw(st.sampled_from([(), (), (1,), (3,)]))
    m, n, k = draw(SIZES), draw(SIZES), draw(depths)

    def matrix(rows, columns, transposed=False, padding=0):
        if transposed:
            return matrix(columns, rows, False, padding).mT
        whole = torch.randn(*batch, rows, columns + padding, device=device).to(dtype)
        return whole[..., padding:]

    paddings = st.sampled_from([0, 3])
    a, b = (matrix(*shape, draw(st.booleans()), draw(paddings)) for shape in ((m, k), (k, n)))
    if batch and draw(st.booleans()):
        b = b[:1].expand_as(b)
    out = matrix(m, n, False, 0 if batch else draw(paddings))
    addend = [None, out, matrix(m, n, True), matrix(1, n), matrix(m, 1)][draw(st.integers(0, 4))]
    if addend is not out:
        out.fill_(torch.nan)
    return Gemm(a, b, out, addend, *draw(st.sampled_from([(1, 1), (-0.5, 2)])))


def assert_computes(kernel, gemm):
    expected = gemm.alpha * gemm.a.double() @ gemm.b.double()
    for scale in gemm.scales or ():
        expected *= scale
    added = 0 if gemm.addend is None else gemm.beta * gemm.addend.double().clone()
    others = [gemm.a, gemm.b, *([] if gemm.out.is_contiguous() else [gemm.out._base[..., :3]])]
    before = [tensor.double().clone() for tensor in others]
    kernel(gemm)
    assert_accurate(gemm.out, expected + added, scale=expected.abs().max().item())
    assert all(old.equal(new.double()) for old, new in zip(before, others, strict=True))
