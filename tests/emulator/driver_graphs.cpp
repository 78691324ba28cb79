// Graphs, and their user objects.
#include "driver.h"

using namespace emulator;

namespace {

// A node's handle is its graph, in which it is the last node.
Status append_node(Graph** node, Graph* graph, Graph* const* dependencies, size_t count, Operation operation) {
    if (count != !graph->operations.empty() || (count && *dependencies != graph)) {
        return report_error(INVALID_VALUE, "the graph is not a linear chain");
    }
    graph->operations.push_back(std::move(operation));
    graph->cooperative_error = "the node is not a kernel";
    *node = graph;
    return SUCCESS;
}

// CUDA_MEMSET_NODE_PARAMS and CUDA_MEMCPY3D.
struct FillParams {
    void* destination;
    size_t pitch;
    unsigned value, element_size;
    size_t width, height;
};

struct CopyParams {
    struct {
        size_t x, y, z, level;
        int memory_type;
        void *host, *device, *array, *reserved;
        size_t pitch, height;
    } source, destination;
    size_t width, height, depth;
};

}  // namespace

extern "C" {

Status cuGraphCreate(Graph** graph, unsigned) {
    *graph = new Graph;
    return SUCCESS;
}

Status cuGraphAddKernelNode_v2(Graph** node, Graph* graph, Graph* const* dependencies, size_t count,
                               const Launch* launch) {
    REQUIRE_CONTEXT;
    Operation operation;
    RETURN_IF_FAILED(build_launch(*launch, operation));
    RETURN_IF_FAILED(append_node(node, graph, dependencies, count, std::move(operation)));
    graph->cooperative_error = find_cooperative_error(*launch);
    return SUCCESS;
}

// Attribute 2 makes the launch cooperative.
Status cuGraphKernelNodeSetAttribute(Graph* node, int attribute, const int* value) {
    if (attribute != 2 || *value != 1) {
        return INVALID_VALUE;
    }
    return node->cooperative_error ? report_error(COOPERATIVE_LAUNCH_TOO_LARGE, node->cooperative_error) : SUCCESS;
}

Status cuGraphAddMemsetNode(Graph** node, Graph* graph, Graph* const* dependencies, size_t count,
                            const FillParams* fill, Context* context) {
    REQUIRE_CONTEXT;
    if (context != state.contexts + get_current_device() || fill->element_size != 1 || fill->height != 1) {
        return report_error(INVALID_VALUE, "the fill is not one row of bytes in the current context");
    }
    return append_node(node, graph, dependencies, count, build_fill(fill->destination, fill->value, fill->width));
}

Status cuGraphAddMemcpyNode(Graph** node, Graph* graph, Graph* const* dependencies, size_t count,
                            const CopyParams* copy, Context* context) {
    REQUIRE_CONTEXT;
    if (context != state.contexts + get_current_device() || copy->height != 1 || copy->depth != 1) {
        return report_error(INVALID_VALUE, "the copy is not one row in the current context");
    }
    return append_node(node, graph, dependencies, count,
                       build_copy_to_device(copy->destination.device, copy->source.device, copy->width));
}

Status cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) {
    REQUIRE_CONTEXT;
    *executable = new Graph(*graph);
    return SUCCESS;
}

Status cuGraphLaunch(Graph* graph, Stream* handle) {
    REQUIRE_STREAM;
    REJECT_IF_CAPTURING;
    trace_event("graph " + std::to_string(graph->operations.size()));
    add_count(GRAPH_LAUNCHES);
    for (auto& operation : graph->operations) {
        stream->enqueue_operation(operation);
    }
    return stream->enqueue_operation([user_objects = graph->user_objects] { return SUCCESS; });
}

Status cuGraphDestroy(Graph* graph) {
    delete graph;
    return SUCCESS;
}
Status cuGraphExecDestroy(Graph* graph) { return cuGraphDestroy(graph); }

Status cuUserObjectCreate(std::shared_ptr<void>** object, void* data, void (*destroy)(void*), unsigned count,
                          unsigned flags) {
    if (count != 1 || flags != 1) {
        return INVALID_VALUE;
    }
    *object = new std::shared_ptr<void>(data, destroy);
    return SUCCESS;
}

// Flag 1 moves the caller's reference to the graph.
Status cuGraphRetainUserObject(Graph* graph, std::shared_ptr<void>* object, unsigned count, unsigned flags) {
    if (!graph || count != 1 || flags != 1) {
        return INVALID_VALUE;
    }
    graph->user_objects.push_back(std::move(*object));
    delete object;
    return SUCCESS;
}
}
