"""NumPy expressions, each of which must mean the same with Tensors in place of its arrays."""

import numpy as np

rng = np.random.default_rng(0)
_square = rng.normal(size=(5, 5))
ARRAYS = {
    "v": rng.normal(size=7),
    "w": rng.random(7) + 0.5,
    "up": np.cumsum(rng.random(6) + 0.1),
    "m": rng.normal(size=(4, 6)),
    "f": rng.normal(size=(6, 9)).astype("float32"),
    "c": rng.normal(size=(2, 5, 8)),
    "sq": _square,
    "spd": _square @ _square.T + np.eye(5),
    "z": rng.normal(size=(4, 6)) + 1j * rng.normal(size=(4, 6)),
    "i": np.array([3, 0, 2, 2, 1, 3, 0]),
    "k": rng.integers(1, 90, (4, 6)).astype("int16"),
    "b": rng.random((4, 6)) < 0.5,
    "gaps": np.where(rng.random((4, 6)) < 0.2, np.nan, rng.normal(size=(4, 6))),
}


def lines(text):
    return [case.strip() for line in text.splitlines() for case in line.split(";") if case.strip()]


# These must not wait. JAX computes them too.
QUEUED = lines("""
    xp.tan(m); xp.arcsinh(m); xp.hypot(m, 2); xp.log2(w); xp.log10(w); xp.exp2(f); xp.cbrt(m)
    xp.logaddexp(v, w); xp.fmax(gaps, m); xp.gcd(k, 12); xp.divmod(k, 7); xp.modf(m); xp.frexp(m)
    xp.reciprocal(w); xp.heaviside(v, 0.5); xp.deg2rad(v); xp.square(k); xp.nextafter(v, w)
    k & 5; 3 | k; k ^ k[0]; ~k; k << 2; k >> 1; ~b; divmod(k, 4); xp.floor(m); xp.round(m, 1)
    xp.add.outer(v, up); xp.multiply.outer(m, v); xp.add.accumulate(m); xp.add.reduce(c, axis=1)
    xp.maximum.accumulate(m, axis=1); xp.subtract.reduce(m); xp.logical_or.reduce(b, axis=1)
    xp.einsum("ij,kj->ik", m, m); xp.einsum("...ij,...ij->...", c, c); xp.einsum("ii", sq)
    xp.einsum("ij->ji", m); xp.einsum("ii->i", sq); xp.einsum(m, [0, 1], [1]); xp.outer(v, m)
    xp.inner(m, m); xp.tensordot(c, sq, (1, 0)); xp.kron(sq, m); xp.vdot(m, m.T); xp.vecdot(z, z)
    xp.cross(m[:, :3], m[:, 3:]); xp.trace(c, 1, 1, 2); m.trace(); m.dot(up)
    xp.hstack([v, up]); xp.hstack([m, b]); xp.vstack([v, w]); xp.dstack([m, m])
    xp.column_stack([up, m.T]); xp.block([[m, m], [m, m]]); xp.append(v, m); xp.append(m, m, 0)
    xp.stack([v[0], w[1]]); xp.concatenate(c); xp.concatenate([v, i], dtype="float32")
    xp.split(m, 3, 1); xp.array_split(v, 3); xp.hsplit(m, [1, 4]); xp.unstack(m, axis=1)
    xp.moveaxis(c, 0, -1); xp.rot90(m); xp.fliplr(m); xp.flipud(m); xp.atleast_3d(v); c.mT
    xp.expand_dims(m, (0, 3)); m[None].squeeze(); xp.broadcast_arrays(m, up); c.swapaxes(0, 2)
    m.reshape(3, 8, order="F"); m.ravel("F"); m.T.flatten(); c.transpose(1, 0, 2); c.transpose()
    xp.meshgrid(v, up); xp.meshgrid(v, up, i, indexing="ij", sparse=True); xp.tile(m, (2, 1, 3))
    xp.repeat(m, 5, axis=1); v.repeat(2); xp.roll(m, 5); xp.roll(c, (1, -9), (1, 2))
    xp.resize(v, (4, 5)); xp.diag(v, -2); xp.diag(m, 4); xp.diagflat(m[0]); xp.vander(up, 9)
    xp.pad(m, 2); xp.pad(m, ((0, 7), (1, 2)), "reflect"); xp.pad(v, (3, 1), constant_values=1.5)
    xp.median(m); xp.median(c, (0, 2), keepdims=True); xp.nanmedian(gaps, 1); xp.ptp(m, 0)
    xp.percentile(m, 30); xp.percentile(m, [1, 25, 50, 75, 99], axis=1); xp.quantile(c, w / 2, 2)
    m.std(); c.var(1, ddof=4); xp.nanmean(gaps, 0); xp.nanmax(gaps); xp.nansum(gaps, 1); m.prod(0)
    xp.average(m, 1, up); xp.count_nonzero(b); xp.count_nonzero(b, axis=0); b.any(0); b.all()
    xp.sum(m, where=b); m.max(1, initial=0.5); xp.mean(k, 0, "float32"); xp.trapezoid(m, up)
    m.cumsum(1); m.cumprod(); xp.cumulative_prod(m, axis=1, include_initial=True); xp.diff(m, 2)
    xp.diff(m, axis=0, prepend=0.0, append=m); xp.gradient(m); xp.gradient(v, 0.5); xp.unwrap(9 * v)
    xp.histogram(m, 12); xp.histogram(f, 5, (-1.0, 1.0), density=True); xp.histogram(m, up - 2)
    xp.histogram(v, [-9, 0, 1, 9], weights=w); xp.histogram2d(v, w, (4, 5)); xp.digitize(m, up)
    xp.bincount(i, minlength=6); xp.bincount(i, w, 4); xp.cov(m); xp.cov(v, w); xp.cov(v)
    xp.cov(m, rowvar=False); xp.corrcoef(m); xp.interp(m, up, up * up); xp.interp(0.7, up, up)
    xp.convolve(v, up); xp.convolve(up, v, "same"); xp.correlate(v, w[:3]); xp.polyval(v, m)
    xp.sort(m, 0); xp.sort(m, axis=None); xp.argsort(m); xp.partition(v, 5)[5]; xp.lexsort((v, i))
    xp.argpartition(m, 4, axis=1)[:, 4]; xp.searchsorted(up, m, side="right"); xp.isin(k, i)
    xp.take_along_axis(m, xp.argsort(m, 1), 1); xp.take(v, i + 5, mode="wrap"); xp.angle(z)
    xp.select([m > 1, m < 0], [m, k], 7); xp.choose(i, [v, w, 2 * v, 3 * w]); xp.isclose(m, k)
    xp.nan_to_num(gaps); xp.sinc(v); xp.i0(v); m.clip(0); z.conj(); z.real; z.imag; m.real
    m.view("int64"); z.view("float64"); xp.maximum(z, z[0]); xp.clip(m, -w[0], w[1])
    xp.eye(4, 6, 1); xp.identity(5, "int8"); xp.tri(5, 4); xp.linspace(0, 2.5, 11); xp.arange(6)
    xp.linspace(v, w, 9, axis=1); xp.logspace(0, 2, 6); xp.geomspace(1, 9, 7); xp.full((2, 7), v)
    xp.hanning(9); xp.hamming(8); xp.blackman(7); xp.bartlett(6); xp.kaiser(9, 2.5)
    xp.zeros_like(k, shape=5); xp.ones_like(f); xp.full_like(k, 3); xp.array([v, w]); xp.sqrt(2.0)
    xp.asarray([[v[0], 1], [2, w[0]]]); xp.triu_indices(4); xp.r_[v, 1, 0:3]; xp.c_[v, w]
    xp.mgrid[0:3, 1:5]; xp.fft.fft(m); xp.fft.ifft(z, 9, 0); xp.fft.rfft(v); xp.fft.irfft(z)
    xp.fft.fft2(c); xp.fft.rfftn(c, (4, 7), (0, 1)); xp.fft.irfft2(z); xp.fft.hfft(z, 7)
    xp.fft.ihfft(v); xp.fft.fftshift(m); xp.fft.fftfreq(9, 0.5); xp.fft.rfftfreq(8)
    xp.linalg.inv(sq); xp.linalg.solve(sq, sq[0]); xp.linalg.solve(spd, c); xp.linalg.det(sq)
    xp.linalg.slogdet(sq); xp.linalg.cholesky(spd); xp.linalg.eigvalsh(spd); xp.linalg.pinv(m)
    xp.linalg.eigh(spd).eigenvalues; xp.linalg.svd(c).S; xp.linalg.svdvals(m); xp.linalg.cond(sq)
    xp.linalg.norm(m); xp.linalg.norm(c, 1, axis=(1, 2)); xp.linalg.vector_norm(c, axis=1, ord=3.0)
    xp.linalg.matrix_norm(c, keepdims=True); xp.linalg.matrix_power(sq, -3); xp.linalg.trace(c)
    xp.linalg.matrix_rank(c); xp.linalg.outer(v, up); xp.linalg.diagonal(c); xp.linalg.matmul(m, up)
    m[i]; m[i, i]; c[:, i, i + 2]; c[1, :, i]; c[i % 2, ..., 0]; m[i[:, None], [0, 5]]; m[i[0], 2]
    m[[i[0], 1]]; m[i[2]] + 1; c[:, i[0], None, 1:4] * 2; m[..., np.arange(6) > 2]; m[True]
""")
# These must not wait either, but JAX lacks them.
QUEUED_WITHOUT_JAX = lines("""
    xp.lib.stride_tricks.sliding_window_view(m, (2, 3))[::2]; xp.add.reduceat(v, [0, 2, 5])
    xp.lib.stride_tricks.sliding_window_view(v, 3) @ w[:3]; m.flat[7]; m.T.flat[2:9]
    xp.lib.stride_tricks.as_strided(v, (3, 2), (16, 8)); xp.add(k, k, dtype="float32")
    xp.less(k.astype("uint64"), -k); xp.ascontiguousarray(m.T); xp.fix(9 * m)
""")
# These wait for their results' shapes.
WAITING = lines("""
    m[b]; m[m[:, 0] > 0, 1:]; c[:, c[0] > 0]; m[b[:, 0], i[:1]]; xp.nonzero(b); xp.where(b)
    xp.argwhere(b); xp.flatnonzero(b); xp.unique(k, return_counts=True); xp.unique_all(i)
    xp.bincount(i); xp.repeat(v, i); xp.compress(b[0], m, 1); xp.extract(b, m); xp.trim_zeros(i)
    xp.setdiff1d(k, i); xp.union1d(k, i); xp.delete(m, [1, 3], 1); xp.insert(v, 2, w[:3])
    xp.polyfit(v, w, 2); xp.linalg.lstsq(m.T, up)[0]; xp.linalg.multi_dot([m, m.T, m])
    xp.unravel_index(i, (2, 2)); xp.packbits(b); xp.ediff1d(v); xp.histogramdd(m[:, :2], 2)
    xp.apply_along_axis(lambda row: row[:2] * row.sum(), 1, m); v[i[2] : i[0] + 2]
    xp.piecewise(v, [v < 0, v >= 0], [lambda x: -x, 2.0]); xp.split(v, i[:1])
""")
