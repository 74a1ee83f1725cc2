#include <math.h>
#include <ringspan/simulator.h>

#include "plan/choice.h"
#include "plan/links.h"
#include "plan/scripts.h"

struct rsp_simulator {
    rsp_plan_options machine;
    rsp_nodes *nodes;
    rsp_script *scripts[2]; /* by direction, then by rank */
};

/* A rank's links. Each has a timer, and so has its queue of kernels. */
enum { IN, OUT, NODE_IN, NODE_OUT, LINKS, KERNELS = LINKS, TIMERS };

typedef struct rank_state {
    rsp_link links[LINKS];
    double computing;
    struct progress {
        int64_t next_action, next_transfer;
        int32_t launched, started, ended; /* exchanges */
        int64_t unfinished;               /* transfers of the exchange that runs */
        double exchange_start;
        bool is_computing;
    } pass;
} rank_state;

/* A send whose exchange runs at both ends. */
typedef struct delayed {
    double start;
    int32_t rank, index;
} delayed;

typedef struct world {
    const rsp_simulator *simulator;
    rsp_activity_callback *on_activity;
    void *context;
    rank_state *ranks;
    rsp_timers timers; /* the ranks', and last that of `delays` */
    RSP_LIST(delayed) delays;
    int64_t first_delay;
    bool backward;
    double now;
} world;

static rsp_script *script_of(const world *w, int64_t rank) {
    return &w->simulator->scripts[w->backward][rank];
}

static void report(const world *w, int64_t rank, bool is_exchange, double start, double end) {
    if (w->on_activity)
        w->on_activity(w->context, &(rsp_activity){(int)rank, w->backward, is_exchange, start, end});
}

static void set_delay_timer(world *w) {
    if (w->first_delay == w->delays.count) w->first_delay = w->delays.count = 0;
    rsp_timers_set(&w->timers, w->timers.count - 1,
                   w->delays.count ? w->delays.items[w->first_delay].start : INFINITY);
}

static rsp_status start_exchange(world *w, int64_t rank) {
    struct progress *own = &w->ranks[rank].pass;
    const rsp_script *script = script_of(w, rank);
    own->exchange_start = w->now;
    for (; own->next_transfer < script->transfer_count; own->next_transfer++, own->unfinished++) {
        rsp_scripted_transfer t = script->transfers[own->next_transfer];
        if (t.exchange > own->started) break;
        if (t.partner >= w->ranks[t.peer].pass.next_transfer) continue; /* the peer will start it */
        RSP_TRY(RSP_PUSH(w->delays,
                         (delayed){w->now + w->simulator->machine.latency, t.is_send ? (int32_t)rank : t.peer,
                                   t.is_send ? (int32_t)own->next_transfer : t.partner}));
    }
    own->started++;
    set_delay_timer(w);
    return RSP_OK;
}

/* Takes a rank's actions until it computes or has to wait, and starts its next exchange if it may. */
static rsp_status advance(world *w, int64_t rank) {
    struct progress *own = &w->ranks[rank].pass;
    const rsp_script *script = script_of(w, rank);
    for (; !own->is_computing && own->next_action < script->actions.count; own->next_action++) {
        rsp_action action = script->actions.items[own->next_action];
        if (action.kind == RSP_WAIT && action.exchanges > own->ended) break;
        if (action.kind == RSP_LAUNCH) own->launched = action.exchanges;
        if (action.kind != RSP_ATTEND) continue;
        own->is_computing = true;
        w->ranks[rank].computing += action.seconds;
        rsp_timers_set(&w->timers, rank * TIMERS + KERNELS, w->now + action.seconds);
        report(w, rank, false, w->now, w->now + action.seconds);
    }
    return own->started == own->ended && own->started < own->launched ? start_exchange(w, rank) : RSP_OK;
}

static rsp_status put_on_link(world *w, int64_t rank, int link, double seconds, int64_t transfer) {
    RSP_TRY(rsp_link_add(&w->ranks[rank].links[link], w->now, seconds, transfer));
    rsp_timers_set(&w->timers, rank * TIMERS + link, rsp_link_next_end(&w->ranks[rank].links[link]));
    return RSP_OK;
}

static rsp_status start_transfer(world *w) {
    const rsp_simulator *s = w->simulator;
    delayed next = w->delays.items[w->first_delay++];
    set_delay_timer(w);
    rsp_scripted_transfer *send = &script_of(w, next.rank)->transfers[next.index];
    bool in_node = s->nodes->of[next.rank] == s->nodes->of[send->peer];
    double seconds = send->bytes / (in_node ? s->machine.node_bandwidth : s->machine.bandwidth);
    int64_t name = (int64_t)next.index * RSP_MAX_DEGREE + next.rank;
    send->links_left = 2;
    RSP_TRY(put_on_link(w, next.rank, in_node ? NODE_OUT : OUT, seconds, name));
    return put_on_link(w, send->peer, in_node ? NODE_IN : IN, seconds, name);
}

static rsp_status end_transfer_on(world *w, int64_t rank) {
    struct progress *own = &w->ranks[rank].pass;
    if (--own->unfinished > 0) return RSP_OK;
    own->ended++;
    report(w, rank, true, own->exchange_start, w->now);
    return advance(w, rank);
}

static rsp_status take_event(world *w, int64_t timer) {
    if (timer == w->timers.count - 1) return start_transfer(w);
    rank_state *own = &w->ranks[timer / TIMERS];
    if (timer % TIMERS == KERNELS) {
        own->pass.is_computing = false;
        rsp_timers_set(&w->timers, timer, INFINITY);
        return advance(w, timer / TIMERS);
    }
    rsp_link *link = &own->links[timer % TIMERS];
    int64_t name = rsp_link_pop(link), sender = name % RSP_MAX_DEGREE;
    rsp_timers_set(&w->timers, timer, rsp_link_next_end(link));
    rsp_scripted_transfer *send = &script_of(w, sender)->transfers[name / RSP_MAX_DEGREE];
    if (--send->links_left > 0) return RSP_OK;
    RSP_TRY(end_transfer_on(w, sender));
    return end_transfer_on(w, send->peer);
}

static rsp_status play_pass(world *w, int degree) {
    RSP_TRY(rsp_scripts_match(script_of(w, 0), degree));
    for (int rank = 0; rank < degree; rank++) w->ranks[rank].pass = (struct progress){0};
    for (int rank = 0; rank < degree; rank++) RSP_TRY(advance(w, rank));
    for (int64_t timer; w->timers.times[timer = rsp_timers_next(&w->timers)] < INFINITY;) {
        w->now = w->timers.times[timer];
        RSP_TRY(take_event(w, timer));
    }
    for (int rank = 0; rank < degree; rank++)
        if (w->ranks[rank].pass.next_action < script_of(w, rank)->actions.count)
            return RSP_FAIL(RSP_INVALID, "rank %d waits for ever; make all plans from the same arguments",
                            rank);
    return RSP_OK;
}

static rsp_status play(world *w, int degree, rsp_simulation *result) {
    RSP_TRY(RSP_NEW(w->ranks, degree));
    RSP_TRY(rsp_timers_init(&w->timers, (int64_t)degree * TIMERS + 1));
    RSP_TRY(play_pass(w, degree));
    w->backward = true;
    RSP_TRY(play_pass(w, degree));
    *result = (rsp_simulation){.seconds = w->now};
    for (const rank_state *r = w->ranks; r < w->ranks + degree; r++) {
        result->ideal += r->computing / degree;
        result->computing = fmax(result->computing, r->computing);
        result->link = fmax(result->link, fmax(r->links[IN].busy, r->links[OUT].busy));
        result->node_link = fmax(result->node_link, fmax(r->links[NODE_IN].busy, r->links[NODE_OUT].busy));
    }
    return RSP_OK;
}

rsp_status rsp_simulate(rsp_simulator *simulator, rsp_activity_callback *on_activity, void *context,
                        rsp_simulation *result) {
    int degree = (int)simulator->nodes->degree;
    for (int rank = 0; rank < degree; rank++)
        if (!simulator->scripts[true][rank].by_peer)
            return RSP_FAIL(RSP_INVALID, "the simulator has no plan for rank %d", rank);
    world w = {simulator, on_activity, .context = context};
    rsp_status status = play(&w, degree, result);
    for (int64_t i = 0; w.ranks && i < (int64_t)degree * LINKS; i++)
        free(w.ranks[i / LINKS].links[i % LINKS].flows.items);
    free(w.ranks);
    free(w.delays.items);
    rsp_timers_free(&w.timers);
    return status;
}

rsp_status rsp_simulator_add(rsp_simulator *simulator, const rsp_plan *plan) {
    if (!plan || plan->degree != simulator->nodes->degree || simulator->scripts[false][plan->rank].transfers)
        return RSP_FAIL(RSP_INVALID, "the simulator takes one plan for each of its %" PRId64 " ranks",
                        simulator->nodes->degree);
    int64_t transfers = plan->forward.transfers + plan->backward.transfers,
            most = RSP_MAX_SIMULATED_TRANSFERS / plan->degree;
    if (transfers > most)
        return RSP_FAIL(RSP_UNSUPPORTED,
                        "rank %d has %" PRId64 " transfers, over the simulator's limit of %" PRId64
                        " on %d ranks",
                        plan->rank, transfers, most, plan->degree);
    for (int backward = 0; backward < 2; backward++)
        RSP_TRY(rsp_script_write(plan, backward, simulator->machine.flops,
                                 &simulator->scripts[backward][plan->rank]));
    return RSP_OK;
}

static rsp_status init(rsp_simulator *s, int degree, const rsp_plan_options *options) {
    RSP_TRY(rsp_check_degree(degree));
    RSP_TRY(rsp_take_plan_options(options, degree, &s->machine));
    RSP_TRY(rsp_nodes_find(&s->machine, degree, &s->nodes));
    RSP_TRY(RSP_NEW(s->scripts[false], degree));
    return RSP_NEW(s->scripts[true], degree);
}

rsp_status rsp_simulator_create(int degree, const rsp_plan_options *options, rsp_simulator **simulator) {
    RSP_TRY(RSP_NEW(*simulator, 1));
    rsp_status status = init(*simulator, degree, options);
    if (status != RSP_OK) {
        rsp_simulator_destroy(*simulator);
        *simulator = NULL;
    }
    return status;
}

void rsp_simulator_destroy(rsp_simulator *simulator) {
    if (!simulator) return;
    for (int backward = 0; backward < 2; backward++) {
        for (int64_t rank = 0; simulator->scripts[backward] && rank < simulator->nodes->degree; rank++)
            rsp_script_free(&simulator->scripts[backward][rank]);
        free(simulator->scripts[backward]);
    }
    free(simulator->nodes);
    free(simulator);
}
