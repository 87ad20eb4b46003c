/* Loads the library that its argument names, and unloads it. */
#include <dlfcn.h>

int main(int argc, char **argv)
{
    void *plugin = argc == 2 ? dlopen(argv[1], RTLD_NOW) : 0;
    return !plugin || dlclose(plugin);
}
