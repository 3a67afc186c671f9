"""Ten ordinary NumPy programs, each a function of a namespace `xp`, and their inputs by size."""

# ruff: noqa: E741, N803, N806

import numpy as np
import scipy.sparse


def kmeans(xp, X, C, iters=10):
    k = C.shape[0]
    for _ in range(iters):
        d = xp.sum(X**2, axis=1)[:, None] - 2 * X @ C.T + xp.sum(C**2, axis=1)
        labels = xp.argmin(d, axis=1)
        C = xp.stack([X[labels == j].mean(axis=0) for j in range(k)])
    return C


def heat(xp, u, steps=50, a=0.2):
    u = u.copy()
    for _ in range(steps):
        u[1:-1, 1:-1] += a * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        )
    return u


def wave(xp, u, steps=30, c2=0.2):
    prev = u.copy()
    for _ in range(steps):
        lap = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 4 * u
        u, prev = 2 * u - prev + c2 * lap, u
    return u


def nbody(xp, pos, vel, m, steps=5, dt=1e-3):
    for _ in range(steps):
        d = pos[None, :, :] - pos[:, None, :]
        r = xp.linalg.norm(d, axis=-1)
        xp.fill_diagonal(r, xp.inf)
        acc = xp.einsum("ijk,ij->ik", d, m / r**3)
        vel = vel + dt * acc
        pos = pos + dt * vel
    return pos


def asian_option(xp, paths, steps=50, S0=100.0, K=100.0, r=0.05, sigma=0.2):
    dt = 1.0 / steps
    z = xp.random.default_rng(0).standard_normal((paths, steps))
    S = S0 * xp.exp(xp.cumsum((r - sigma**2 / 2) * dt + sigma * dt**0.5 * z, axis=1))
    payoff = float(np.exp(-r)) * xp.maximum(S.mean(axis=1) - K, 0)
    return xp.stack([payoff.mean(), payoff.std() / paths**0.5])


def kalman(xp, zs, F, H, Q, R):
    n = F.shape[0]
    x, P, I = xp.zeros(n), xp.eye(n), xp.eye(n)
    for z in zs:
        x = F @ x
        P = F @ P @ F.T + Q
        K = P @ H.T @ xp.linalg.inv(H @ P @ H.T + R)
        x = x + K @ (z - H @ x)
        P = (I - K @ H) @ P
    return x


def spectrogram(xp, signal, nfft=256, hop=128):
    frames = xp.lib.stride_tricks.sliding_window_view(signal, nfft)[::hop]
    spec = xp.fft.rfft(frames * xp.hanning(nfft), axis=1)
    return 10 * xp.log10(xp.abs(spec) ** 2 + 1e-12)


def cg(xp, A, b, iters=300):
    """A is a scipy.sparse CSR matrix. Jacobi-preconditioned."""
    minv = 1 / A.diagonal()
    x, r = xp.zeros_like(b), b.copy()
    p = z = minv * r
    rz = r @ z
    for _ in range(iters):
        Ap = A @ p
        alpha = rz / (p @ Ap)
        x, r = x + alpha * p, r - alpha * Ap
        if xp.linalg.norm(r) < 1e-10:
            break
        z = minv * r
        rz, old = r @ z, rz
        p = z + (rz / old) * p
    return x


def mlp(xp, X, y, W1, W2, steps=20, lr=0.1):
    n = X.shape[0]
    W1, W2 = W1.copy(), W2.copy()
    for _ in range(steps):
        h = xp.maximum(X @ W1, 0)
        logits = h @ W2
        p = xp.exp(logits - logits.max(axis=1, keepdims=True))
        p /= p.sum(axis=1, keepdims=True)
        p[xp.arange(n), y] -= 1
        dh = p @ W2.T
        dh[h <= 0] = 0
        W2 -= lr / n * (h.T @ p)
        W1 -= lr / n * (X.T @ dh)
    return W1


def detector(xp, frames, dark, gain):
    out = []
    for raw in frames:
        f = ((raw & 0x3FFF).astype(xp.float32) - dark) * gain
        f[f < 0] = 0
        f -= xp.median(f, axis=1, keepdims=True)
        counts, _ = xp.histogram(f, bins=64, range=(-512, 512))
        out.append(xp.concatenate([counts, xp.percentile(f, [1, 50, 99]), f.std()[None]]))
    return xp.stack(out)


SIZES = {
    "kmeans": [1000, 100_000],
    "heat": [128, 512, 1024],
    "wave": [128, 512, 1024],
    "nbody": [64, 512],
    "asian_option": [200, 20_000],
    "kalman": [200],
    "spectrogram": [16_384, 1 << 20],
    "cg": [1138],
    "mlp": [128, 8192],
    "detector": [128, 1024],
}


def inputs(name, n, matrix):
    """`matrix` is the one that `cg` solves."""
    g = np.random.default_rng(0)
    if name == "kmeans":
        X = g.normal(size=(n, 8))
        return X, X[:8].copy()
    if name in ("heat", "wave"):
        return (g.random((n, n)),)
    if name == "nbody":
        return g.normal(size=(n, 3)), g.normal(size=(n, 3)), g.random(n)
    if name == "asian_option":
        return (n,)
    if name == "kalman":
        return (
            g.normal(size=(n, 3)),
            np.eye(6) + 0.1 * np.eye(6, k=3),
            np.eye(3, 6),
            0.01 * np.eye(6),
            np.eye(3),
        )
    if name == "spectrogram":
        return (g.normal(size=n),)
    if name == "cg":
        A = scipy.sparse.csr_array(matrix)
        return A, A @ np.ones(A.shape[0])
    if name == "mlp":
        return (
            g.normal(size=(n, 64)),
            g.integers(0, 10, n),
            0.1 * g.normal(size=(64, 128)),
            0.1 * g.normal(size=(128, 10)),
        )
    return (
        g.poisson(300, (4, n, n)).astype(np.uint16),
        g.normal(100, 3, (n, n)).astype("f4"),
        g.normal(1, 0.1, (n, n)).astype("f4"),
    )
