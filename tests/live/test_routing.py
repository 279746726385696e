import pytest
from live.robot import CAMERA, IMAGE, JOINT_STATE, JOINTS, POSE

from neophobe.live.routing import RouteKind, TopicRouter
from neophobe.live.watcher import Watcher, WatchOptions
from neophobe.recordings.ros import MessageDecoder


def route_cameras(router, *topics, is_complete=True):
    routes = router.resolve_routes([MessageDecoder(topic, IMAGE) for topic in topics], is_complete)
    return {route.topic: route.model_stream for route in routes}


def route_robots(router, *namespaces, is_complete=True):
    decoders = [
        MessageDecoder(namespace + topic, type_name)
        for namespace in namespaces
        for topic, type_name in ((CAMERA, IMAGE), (JOINTS, JOINT_STATE))
    ]
    return [route.topic for route in router.resolve_routes(decoders, is_complete)]


@pytest.fixture
def router(arm_model):
    return TopicRouter(Watcher(arm_model, WatchOptions()).context)


def test_only_learned_topics_and_poses_are_routed(router):
    topics = {CAMERA: IMAGE, "/rear": IMAGE, JOINTS: JOINT_STATE, "/other": JOINT_STATE, "/pose": POSE}
    routes = router.resolve_routes([MessageDecoder(*entry) for entry in topics.items()])
    assert [(route.topic, route.kind, route.model_stream) for route in routes] == [
        (CAMERA, RouteKind.FRAMES, CAMERA),
        (JOINTS, RouteKind.SIGNALS, None),
        ("/pose", RouteKind.POSE, None),
    ]


def test_only_camera_is_used_under_any_name_after_discovery(router):
    topics = "/eye/image", "/eye/image/compressed", "/eye/depth/image", "/neophobe/heat_map"
    assert route_cameras(router, *topics, is_complete=False) == {}
    assert route_cameras(router, *topics) == {"/eye/image/compressed": CAMERA}
    assert route_cameras(router, *topics, CAMERA) == {CAMERA: CAMERA}


def test_failed_camera_is_not_replaced_by_another(router):
    assert route_cameras(router, CAMERA, "/rear") == {CAMERA: CAMERA}
    assert route_cameras(router, "/rear") == {}


def test_two_unknown_cameras_require_a_remap(arm_model, router):
    assert route_cameras(router, "/left", "/right") == {}
    remapped = TopicRouter(Watcher(arm_model, WatchOptions(remap={"/right": CAMERA})).context)
    assert route_cameras(remapped, "/left", "/right") == {"/right": CAMERA}


def test_namespace_is_inferred_after_discovery_and_then_kept(router):
    assert route_robots(router, "/amr01", is_complete=False) == []
    assert route_robots(router, "/amr01", "/amr02") == []
    assert route_robots(router, "/amr02") == [f"/amr02{CAMERA}", f"/amr02{JOINTS}"]
    assert route_robots(router, "/amr01") == []
