"""Lidar labelling, the organised depth cloud, and the transform tree."""

import math

import numpy as np
import pytest
from world import (
    FRAME_PERIOD_NS,
    PERSON,
    ROAD,
    WALL,
    create_board_points,
    create_frame,
    create_lens,
    create_point_cloud,
    create_road_labels,
    create_surroundings,
    create_transform,
    draw_board,
    read_added_field,
)

from spidermesh_ros.errors import UserError
from spidermesh_ros.geometry.point_cloud import Field, create_organised_points
from spidermesh_ros.geometry.projection import get_projection
from spidermesh_ros.geometry.transforms import TransformTree

SECOND = 10 * FRAME_PERIOD_NS


def create_person_and_wall_labels(label=PERSON, width=0.5):
    return draw_board(draw_board(create_road_labels(), WALL, 10, 0, 12, 4), label, 5, 0, width)


@pytest.mark.parametrize("label", [PERSON, 7])
@pytest.mark.parametrize("beam_step", [0.4, 2.0])
def test_occluded_wall_points_do_not_get_object_label(label, beam_step):
    """The lidar is offset from the camera, so it measures wall points occluded in the image."""
    slope_y, slope_z = np.tan(np.radians(np.mgrid[-20:20:0.2, -5:4:beam_step])).reshape(2, -1)
    on_object = np.abs(0.4 + 5 * slope_y) < 0.25
    x = np.where(on_object, 5, 10)
    points = np.stack([x, 0.4 + x * slope_y, 1.0 + x * slope_z], 1)
    labels = read_added_field(
        create_frame(create_person_and_wall_labels(label)).label_cloud(create_point_cloud(points))
    )
    assert (labels[on_object] == label).all()
    occluded = ~on_object & (np.abs(points[:, 1]) < 0.45) & (np.abs(points[:, 2] - 0.9) < 0.35)
    assert occluded.any()
    assert (labels[occluded] == 255).all()
    assert (labels[~on_object & (np.abs(points[:, 1]) > 0.6)] == WALL).all()
    if label == PERSON:
        assert not (labels[~on_object] == PERSON).any()


def test_oversized_mask_does_not_label_wall_points():
    person, wall = create_board_points(5, 0), create_board_points(10, 0, 4, 2)
    frame = create_frame(create_person_and_wall_labels(width=0.7))
    labels = read_added_field(frame.label_cloud(create_point_cloud(np.vstack([person, wall]))))
    assert np.flatnonzero(labels == PERSON).tolist() == list(range(len(person)))


def test_road_points_do_not_occlude_each_other():
    x, y = np.mgrid[4:25:0.1, -1:1:0.05].reshape(2, -1)
    cloud = create_frame(create_road_labels()).label_cloud(create_point_cloud(np.c_[x, y, 0 * y]))
    assert (read_added_field(cloud) == ROAD).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", "<>")
def test_arbitrary_point_layout_keeps_existing_fields(order):
    layout = np.dtype(
        {
            "names": ["label", "z", "x", "y"],
            "formats": [order + dtype for dtype in ("u2", "f4", "f8", "i2")],
            "offsets": [0, 3, 7, 16],
            "itemsize": 19,
        }
    )
    rows = [
        [(1, 1, 5, 0), (2, 1, 10, 3), (3, 1, -5, 0)],
        [(4, np.nan, 5, 0), (5, 1, 1e300, 0), (6, 1, 5, 30)],
    ]
    points = np.array(rows, layout)
    cloud = create_point_cloud(np.empty((0, 3)))
    cloud.fields = [Field("label", 0, 4), Field("z", 3, 7), Field("x", 7, 8), Field("y", 16, 3)]
    cloud.height, cloud.width, cloud.point_step, cloud.row_step = 2, 3, 19, 60
    cloud.data, cloud.is_bigendian = b"pad".join(row.tobytes() for row in points), order == ">"
    labelled = create_frame(create_person_and_wall_labels()).label_cloud(cloud)
    assert (labelled.height, labelled.width, labelled.row_step, labelled.is_bigendian) == (
        2,
        3,
        84,
        order == ">",
    )
    assert labelled.fields[:4] == cloud.fields
    assert labelled.data.reshape(6, 28)[:, :19].tobytes() == cloud.data.replace(b"pad", b"")
    assert read_added_field(labelled, "spidermesh_label").tolist() == [
        PERSON,
        WALL,
        255,
        255,
        255,
        255,
    ]
    assert read_added_field(labelled, "confidence").tolist() == [204, 204, 0, 0, 0, 0]


def test_empty_cloud_stays_empty():
    labelled = create_frame(create_person_and_wall_labels()).label_cloud(
        create_point_cloud(np.empty((0, 3)))
    )
    assert (labelled.width, len(labelled.data), labelled.fields[-1].name) == (0, 0, "confidence")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": b"short"}, "5 bytes"),
        ({"point_step": 0}, "0 bytes"),
        ({"point_step": 10}, "beyond its point_step"),
        ({"fields": [Field("x", 0, 7)]}, "needs x, y and z"),
    ],
)
def test_malformed_cloud_is_rejected(change, cause):
    cloud = create_point_cloud(create_board_points(5, 0))
    vars(cloud).update(change)
    with pytest.raises(UserError, match=cause):
        create_frame(create_road_labels()).label_cloud(cloud)


@pytest.mark.parametrize("settings", [{}, {"camera_pose": ()}])
def test_ego_motion_between_cloud_and_image_is_compensated(settings):
    surroundings = create_surroundings(**settings)
    optical = create_transform("base_link", "camera", (0, 0, 1.3), (-0.5, 0.5, -0.5, 0.5))
    surroundings.transforms.add_transforms(
        [optical, create_transform("base_link", "lidar", (1, 0, 2))], static=True
    )
    surroundings.transforms.add_transforms(
        create_transform("odom", "base_link", (0, n, 0), stamp=n * FRAME_PERIOD_NS) for n in (1, 2)
    )
    frame = create_frame(create_person_and_wall_labels(), surroundings, stamp=2 * FRAME_PERIOD_NS)
    cloud = create_point_cloud(
        create_board_points(5, 1) - (1, 0, 2), "lidar", stamp=FRAME_PERIOD_NS
    )
    assert (read_added_field(frame.label_cloud(cloud)) == PERSON).all()


@pytest.mark.parametrize(
    "lens",
    [
        create_lens(distortion=(-0.3, 0.1, 0.002, -0.001, 0)),
        create_lens(distortion=(-0.5, 0, 0, 0)),  # non-monotonic within the image
        create_lens(
            [170, 0, 320, 0, 170, 240, 0, 0, 1], model="equidistant"
        ),  # wider than 180 degrees
    ],
)
def test_projection_tables_match_lens_model(lens):
    points = np.random.default_rng(0).normal(size=(50_000, 3))
    expected = lens.project_rays(points)
    indices, *pixels = get_projection(lens).project_points(points.T)
    assert np.abs(np.transpose(pixels) - expected[indices]).max() < 0.6
    in_view = ((expected >= -0.5) & (expected < (639.5, 479.5))).all(1)
    assert len(indices) == pytest.approx(in_view.sum(), rel=0.03)
    pixels = np.array([[320, 228], [100, 400], [40, 230]])
    np.testing.assert_allclose(
        get_projection(lens).unproject_pixels(pixels).T, lens.unproject_pixels(pixels), atol=5e-4
    )


def test_organised_cloud_has_one_point_per_pixel():
    depth, labels = np.array([[0, 2000]], np.uint16), np.array([[1, 2]], np.uint8)
    points = create_organised_points(depth, labels, (2, 4, 0.5, 0.5), np.zeros((256, 3), np.uint8))
    expected = [[[np.nan] * 3, [0.5, -0.25, 2]]]
    np.testing.assert_allclose(points[["x", "y", "z"]].tolist(), expected, 1e-6)
    assert points["label"].tolist() == [[1, 2]]


def test_transforms_chain_and_are_interpolated():
    tree = TransformTree()
    quarter = (0, 0, -math.sqrt(0.5), -math.sqrt(0.5))  # q and -q are the same rotation
    tree.add_transforms([create_transform("/base", "/arm", (2, 0, 0), quarter, 2 * SECOND)])
    # This transform arrives out of order.
    tree.add_transforms([create_transform("base", "arm", stamp=19 * FRAME_PERIOD_NS)])
    tree.add_transforms(
        [create_transform("arm", "hand", (1, 0, 0)), create_transform("base", "eye", (0, 0, 1))],
        True,
    )
    # A zero quaternion is invalid, so this transform is ignored.
    tree.add_transforms([create_transform("arm", "hand", rotation=(0, 0, 0, 0))], True)
    halfway = tree.lookup_transform("eye", "hand", 195 * FRAME_PERIOD_NS // 10).translation
    np.testing.assert_allclose(halfway, (1 + math.sqrt(0.5), math.sqrt(0.5), -1))
    np.testing.assert_allclose(
        tree.lookup_transform("base", "hand", 21 * FRAME_PERIOD_NS).translation, (2, 1, 0)
    )
    with pytest.raises(UserError, match="share a clock"):
        tree.lookup_transform("base", "hand", 9 * SECOND)
    assert tree.lookup_transform("arm", "hand", 9 * SECOND).translation.tolist() == [1, 0, 0]


@pytest.mark.parametrize("seconds", [3, 30])
def test_transforms_handle_looping_bag_and_expire(seconds):
    tree = TransformTree()
    for _ in range(2):
        for step in range(1, 2 * seconds):
            tree.add_transforms(
                [create_transform("odom", "base", (step, 0, 0), stamp=step * SECOND // 2)]
            )
            assert tree.lookup_transform("odom", "base", step * SECOND // 2).translation[0] == step
    if seconds > 10:
        with pytest.raises(UserError, match="another time"):
            tree.lookup_transform("odom", "base", SECOND)


def test_transform_tree_tolerates_cycles_and_limits_frame_count():
    tree = TransformTree()
    tree.add_transforms(
        [create_transform("a", "b", (1, 0, 0)), create_transform("b", "a", (-1, 0, 0))], static=True
    )
    tree.add_transforms(create_transform("a", f"tag{number}") for number in range(1100))
    assert tree.lookup_transform("a", "b", SECOND).translation[0] == 1
    with pytest.raises(UserError, match="does not lead from 'tag0'"):
        tree.lookup_transform("a", "tag0", 0)
