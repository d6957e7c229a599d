"""A batch of constant-velocity Kalman filters in a plane.

A state is (x, y, vx, vy) and a measurement is (x, y). `means` is Nx4 and `covariances` is Nx4x4;
the functions modify both in place.
"""

import numpy as np

# Beyond this squared Mahalanobis distance, a measurement's weight falls, as in a Student-t filter.
_INLIER_DISTANCE = 3.0
_IDENTITY = np.eye(2)
_ADJUGATE_SIGNS = np.array([[1.0, -1.0], [-1.0, 1.0]])
_POSITION, _VELOCITY = np.diag([1.0, 1, 0, 0]), np.diag([0.0, 0, 1, 1])
_COUPLING = np.eye(4, k=2)


def predict_states(
    means: np.ndarray, covariances: np.ndarray, interval: float, noise_densities: np.ndarray
) -> None:
    """Advance the states by `interval` seconds.

    `noise_densities` has each filter's spectral density of white acceleration, in units² per s³.
    """
    transition = np.eye(4) + interval * _COUPLING
    noise = interval**3 / 3 * _POSITION + interval**2 / 2 * (_COUPLING + _COUPLING.T)
    noise += interval * _VELOCITY
    means[:] = means @ transition.T
    covariances[:] = transition @ covariances @ transition.T
    covariances += noise_densities[:, None, None] * noise


def update_states(
    means: np.ndarray,
    covariances: np.ndarray,
    positions: np.ndarray,
    noises: np.ndarray,
    gate: float = np.inf,
) -> np.ndarray:
    """Correct the states with Nx2 measured `positions`, whose covariances `noises` are Nx2x2.

    Returns:
        Whether each measurement was applied. It is not if it is NaN, or if its squared Mahalanobis
        distance exceeds `gate`.
    """
    innovations = (positions - means[:, :2])[:, :, None]
    inverses = _invert_symmetric(covariances[:, :2, :2] + noises)
    distances = (innovations * (inverses @ innovations)).sum((1, 2))
    is_applied = distances <= gate
    weights = _INLIER_DISTANCE / np.fmax(distances, _INLIER_DISTANCE)
    gains = covariances[:, :, :2] @ inverses * weights[:, None, None]
    np.add(means, (gains @ innovations)[:, :, 0], means, where=is_applied[:, None])
    reduction = gains @ covariances[:, :2]
    reduction = (reduction + reduction.transpose(0, 2, 1)) / 2
    np.subtract(covariances, reduction, covariances, where=is_applied[:, None, None])
    return is_applied


def create_covariances(position_covariances: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return Nx4x4 covariances from Nx2x2 of the positions and N isotropic velocity `variances`."""
    covariances = variances[:, None, None] * _VELOCITY
    covariances[:, :2, :2] = position_covariances
    return covariances


def create_plane_covariances(
    angles: np.ndarray, along: np.ndarray, across: np.ndarray
) -> np.ndarray:
    """Return Nx2x2 covariances from the variances `along` and `across` the directions `angles`."""
    directions = np.exp(1j * angles).view(float).reshape(-1, 2)
    outer = directions[:, :, None] * directions[:, None]
    return (along - across)[:, None, None] * outer + across[:, None, None] * _IDENTITY


def _invert_symmetric(matrices: np.ndarray) -> np.ndarray:
    determinants = matrices[:, 0, 0] * matrices[:, 1, 1] - matrices[:, 0, 1] ** 2
    return matrices[:, ::-1, ::-1] * _ADJUGATE_SIGNS / determinants[:, None, None]
