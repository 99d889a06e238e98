// Who holds how much of each GPU. The processes of a run share the GPUs, so this is a file that all of them map.
#include "common.h"

constexpr int MOST_PROCESSES = 64;

struct Ledger {
    long other_program[MOST_GPUS];
    long held[MOST_PROCESSES][MOST_GPUS];
};

// A process owns a row while it locks the byte of that number. However it ends, the lock and so its memory are freed.
static struct flock lock_on(int row) {
    struct flock lock = {};
    lock.l_type = F_WRLCK;
    lock.l_start = row;
    lock.l_len = 1;
    return lock;
}

struct OpenLedger {
    int file;
    Ledger* ledger;
    int own_row = 0;

    OpenLedger() {
        file = open(setting("LEDGER"), O_RDWR | O_CLOEXEC);
        if (ftruncate(file, sizeof(Ledger))) give_up("its ledger cannot be opened");
        ledger = static_cast<Ledger*>(mmap(nullptr, sizeof(Ledger), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
        while (!claim(own_row)) {
            ++own_row;
            if (own_row == MOST_PROCESSES) give_up("too many processes use it");
        }
        memset(ledger->held[own_row], 0, sizeof ledger->held[own_row]);
    }

    bool claim(int row) const {
        struct flock lock = lock_on(row);
        return fcntl(file, F_SETLK, &lock) == 0;
    }

    bool is_alive(int row) const {
        struct flock lock = lock_on(row);
        fcntl(file, F_GETLK, &lock);
        return row == own_row || lock.l_type != F_UNLCK;
    }
};

static OpenLedger& open_ledger() {
    static OpenLedger opened;
    return opened;
}

void hold(int gpu, long bytes) {
    static long peak = 0;
    OpenLedger& opened = open_ledger();
    long& held = opened.ledger->held[opened.own_row][gpu];
    held += bytes;
    if (held > peak) {
        peak = held;
        log_number("peak", peak);
    }
}

long free_bytes(int gpu) {
    OpenLedger& opened = open_ledger();
    long left = setting_of(gpu, "MIB") * MIB - opened.ledger->other_program[gpu];
    for (int row = 0; row < MOST_PROCESSES; ++row) {
        const long held = opened.ledger->held[row][gpu];
        if (held && opened.is_alive(row)) left -= held;
    }
    return left > 0 ? left : 0;
}

extern "C" void sim_take_memory(long gpu, long mib) { open_ledger().ledger->other_program[gpu] += mib * MIB; }
