"""Trains two networks in JAX, and prints the microseconds of a step, as program.cu does."""

import time

import jax
import jax.numpy as jnp


def loss(weights: list[jax.Array], batch: jax.Array) -> jax.Array:
    values = batch
    for matrix in weights:
        values = jnp.tanh(values @ matrix)
    return jnp.mean((values - batch) ** 2)


@jax.jit  # type: ignore[untyped-decorator]
def step(weights: list[jax.Array], batch: jax.Array) -> list[jax.Array]:
    gradients = jax.grad(loss)(weights, batch)
    return [matrix - 0.01 * gradient for matrix, gradient in zip(weights, gradients, strict=True)]


def microseconds_per_step(width: int, rows: int, steps: int, *, reads: bool = False) -> float:
    weights = [jnp.eye(width) for _ in range(6)]
    batch = jnp.ones((rows, width))
    for _ in range(2):  # The first pass compiles.
        start = time.perf_counter()
        for _ in range(steps):
            weights = step(weights, batch)
            if reads:
                float(weights[0][0, 0])
        jax.block_until_ready(weights)
    return 1e6 * (time.perf_counter() - start) / steps


if __name__ == "__main__":
    for width, steps in {128: 2000, 2048: 150}.items():
        print(f"JAX step, width {width}\t{microseconds_per_step(width, 2 * width, steps)}")
    large = microseconds_per_step(512, 1 << 18, 20, reads=True)
    print(f"JAX step of GiBs, and a read\t{large}")
