#include "simulator/model.hpp"

namespace quarry::sim {

void graph_destroy(CUgraph graph) { machine().graphs.remove(graph); }

void graph_instantiate(CUgraphExec* executable, CUgraph graph) {
  *executable = machine().executables.add(machine().graphs.at(graph));
}

void graph_launch(CUgraphExec executable, CUstream handle) {
  const Graph& graph = machine().executables.at(executable);
  Stream& stream = use_stream(handle);
  forbid_while_capturing(stream);
  for (const Work& node : graph.nodes) submit(stream, node);
  // A launch keeps the user objects alive until it has finished.
  submit(stream, {.effect = [held = graph.user_objects](std::span<const View>) {}});
}

void graph_exec_destroy(CUgraphExec executable) { machine().executables.remove(executable); }

void user_object_create(CUuserObject* handle, void* data, CUhostFn destroy, unsigned count,
                        unsigned flags) {
  if (count == 0 || flags != CU_USER_OBJECT_NO_DESTRUCTOR_SYNC) {
    reject(CUDA_ERROR_INVALID_VALUE, "a user object needs a reference, and its one flag");
  }
  ++machine().live_user_objects;
  const UserReference reference(data, [destroy](void* pointer) {
    --machine().live_user_objects;
    machine().callbacks.emplace_back([=] { destroy(pointer); });
  });
  *handle = machine().user_objects.add({reference, std::vector(count, reference)});
}

void user_object_release(CUuserObject handle, unsigned count) {
  auto& owned = machine().user_objects.at(handle).owned;
  if (count > owned.size()) reject(CUDA_ERROR_INVALID_VALUE, "the caller has no such reference");
  owned.resize(owned.size() - count);
  // A sweep at every release would make each capture slower as graphs pile up.
  if (machine().user_objects.size() <= 2 * machine().live_user_objects) return;
  machine().user_objects.remove_if([](const UserObject& object) { return object.any.expired(); });
}

void graph_retain_user_object(CUgraph graph, CUuserObject handle, unsigned count, unsigned flags) {
  const UserObject& object = machine().user_objects.at(handle);
  if (object.any.expired()) reject(CUDA_ERROR_INVALID_HANDLE, "use of a dead user object");
  machine().graphs.at(graph).user_objects.push_back(object.any.lock());
  if ((flags & CU_GRAPH_USER_OBJECT_MOVE) != 0) user_object_release(handle, count);
}

}  // namespace quarry::sim
